"""`--mode=review`: a browser page to accept, correct and measure masks, and its routes."""
