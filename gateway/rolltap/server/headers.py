"""Rolltap's own HTTP headers."""

SESSION_HEADER = "X-Rolltap-Session"
IGNORED_HEADER = "X-Rolltap-Ignored"
# From a router: the ID that the reply is to have, and whether the request may have arrived before.
REPLY_ID_HEADER = "x-rolltap-reply-id"
RESENT_HEADER = "x-rolltap-resent"
