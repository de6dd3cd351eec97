services:
  main:
    stop_grace_period: 0s
