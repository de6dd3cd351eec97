"""Keeps the shell's secrets out of tools' errors, which the model reads and the store keeps."""

import os
import re
from collections.abc import Collection
from urllib.parse import quote, quote_plus

from rolltap.errors import without_credentials
from rolltap.utils.http import without_key

SECRET_NAME = re.compile(r"(?i)(key|token|secret|pass(word|wd)?|signature|credential)s?(_|\d|$)")


def without_secrets(text: str, variables: Collection[str] = ()) -> str:
    """Remove the keys in URLs, and the values of these variables and of any that is named as a secret."""
    values = [os.environ[name] for name in os.environ if name in variables or SECRET_NAME.search(name)]
    # One secret may hold another.
    for value in sorted(values, key=len, reverse=True):
        written = os.fsencode(value)
        for form in (value, quote(written), quote_plus(written), repr(value)[1:-1]):
            text = without_key(text, form)
    return without_credentials(text)
