"""Model files on the controller: fetching, measuring and cutting them up."""
