"""This package simulates a city, and the location traces of the people who live in it."""
