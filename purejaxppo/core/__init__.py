"""The maths: arrays go in and come out, and no function knows a config."""
