"""The post service's commands."""
