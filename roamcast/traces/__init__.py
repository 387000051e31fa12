"""This package reads traces from files into event tables, and writes results to files.

A trace is a set of location events in time order. An event table is a Polars table of events with
roamcast's standard columns, which `table` describes.

`read` drives the reading: `sources` finds the files, `formats` parses them into raw tables,
`interpret` turns those into event tables, and `external_sort` puts the events in time order.
"""
