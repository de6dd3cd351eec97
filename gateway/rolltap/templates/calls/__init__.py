"""The ways in which models write tool calls: a few shapes, whose strings a template supplies."""
