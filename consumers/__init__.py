"""The post service's consumers: timeline, push and analytics."""
