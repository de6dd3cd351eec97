#!/bin/bash
# The tests run the agent's code, so they run as a user who cannot write the reward.
chmod 755 /logs/verifier
chmod -R a+rX /srv /tests
cd /tests
PYTHONPATH=/srv timeout 60 runuser -u nobody -- python3 -m unittest >/logs/verifier/tests.txt 2>&1
if [ "$(tail -n 1 /logs/verifier/tests.txt)" = OK ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
