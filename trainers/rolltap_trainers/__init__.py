"""From Rolltap's rows to weight updates."""

from rolltap_trainers.estimators import advantages
from rolltap_trainers.selection import select

__all__ = ["advantages", "select"]
