"""This package puts several gateways behind one address, as workers on one machine or replicas on Ray."""
