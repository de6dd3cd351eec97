#!/bin/bash
# With -I, Python imports nothing from the agent's folder.
exec python3 -I /tests/check.py
