"""What an application imports. Needs only the plan and PyMongo."""
