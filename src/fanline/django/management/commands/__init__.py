"""`manage.py fanline`."""
