"""Keeping passwords, keys and signatures out of messages."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

PUBLIC_OPTIONS = ("endpoint", "endpoint_url", "region_name", "project", "profile", "account_name")

# What comes before the @ of an Azure URL is a container.
_USER = re.compile(r"(?<!abfs)(?<!abfss)(?<!az)://([^/]*)@")
_QUERY = re.compile(r"(https?://[^?]*)\?([^\s'\"]*)")


def without_credentials(text: str) -> str:
    """Take the passwords, and the queries that sign them, out of URLs."""
    return _QUERY.sub(r"\1", _USER.sub("://", text))


def scrubbed(text: str, url: str, options: Mapping[str, Any]) -> str:
    """A library's message, on one line and without the secrets that the library was given."""
    text = without_credentials(text)
    parts = [*_USER.findall(url), *(query for _, query in _QUERY.findall(url))]
    in_url = [word for part in parts for word in re.findall(r"[^:&=]{8,}", part)]
    for secret in sorted([*_secrets(options), *in_url, *map(unquote, in_url)], key=len)[::-1]:
        text = text.replace(secret, "***")
    return repr(text)[1:-1]


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and name not in PUBLIC_OPTIONS:
            yield value
