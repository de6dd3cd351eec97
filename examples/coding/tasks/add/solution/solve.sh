#!/bin/bash
sed -i 's/a - b/a + b/' /srv/calc.py
