"""The HTTP service: the post service, the admin API and the console, behind one guard."""

from fanline.web.app import create_app

__all__ = ["create_app"]
