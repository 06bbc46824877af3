"""The HTTP service: the routes of the post service and the consumers, behind one guard."""

from operations.web.app import create_app

__all__ = ["create_app"]
