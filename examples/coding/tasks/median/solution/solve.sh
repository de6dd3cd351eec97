#!/bin/bash
sed -i 's/list(values)/sorted(values)/' /srv/averages.py
