"""Several gateways behind one address: worker processes on one machine, or replicas on Ray."""
