"""The HTTP servers: the prediction API for programs, and the review application in `review`."""
