#!/bin/bash
sed -i 's/len(items) - size + 1/len(items)/' /srv/batches.py
