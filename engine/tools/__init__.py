"""What surrounds a program: debugging, testing, displays, notebooks and users' Ray tasks."""
