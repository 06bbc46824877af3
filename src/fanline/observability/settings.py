from pathlib import Path
from typing import Annotated

from pydantic import Field

from fanline.settings import EnvironmentSettings


class MetricsSettings(EnvironmentSettings):
    metrics_port: Annotated[int, Field(ge=0, le=65535)] | None = None
    """0 picks a free one."""
    metrics_host: str = "127.0.0.1"
    metrics_directory: Path | None = None
    """`up` and `autoscale` set it for their children, which report there and open no port."""
