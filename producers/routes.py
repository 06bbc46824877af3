"""All HTTP routes of the post service."""

from fastapi import APIRouter

from fanline.consumers.analytics import routes as analytics
from fanline.consumers.timeline import routes as timeline
from fanline.producers import devices, posts, users

router = APIRouter()
for module in (posts, users, devices, timeline, analytics):
    router.include_router(module.router)
