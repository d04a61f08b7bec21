"""Language models on the controller: finding, measuring and slicing them, without torch."""
