"""Run folders of Garg et al."""
