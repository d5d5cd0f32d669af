"""Replaying network traces through the planner."""
