"""What fanline does for a Django project."""
