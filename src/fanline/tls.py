from fanline.errors import connection_remedy as remedy
from fanline.postgres.database import tls_options as postgres_options

__all__ = ["postgres_options", "remedy"]
