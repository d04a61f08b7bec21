"""The folder that leads a rank's PYTHONPATH. Any other module here could hide one of the user's."""
