"""Published problems, each written with public names alone.

Copy one to begin an experiment of your own.
"""
