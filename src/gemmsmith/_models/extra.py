"""transformers is an extra, and slow to import."""

from typing import Any


def import_transformers(user: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError(f"{user} needs transformers: pip install 'gemmsmith[transformers]'") from error
    return transformers
