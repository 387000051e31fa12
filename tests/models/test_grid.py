from hypothesis import given
from hypothesis import strategies as st

from roamcast.models.geo import grid
from tests.support.helpers import event, metres

LATS, LONS = st.floats(-90, 90), st.floats(-180, 180)
SIDES = st.sampled_from([200, 800, 1000, 2000, 4000])


@given(LATS, LONS, SIDES)
def test_a_point_is_near_the_centre_of_its_cell_anywhere(lat, lon, side_m):
    centre = grid.centre_of(grid.cell_of(lat, lon, side_m), side_m)
    limit = 0.72 if abs(lat) < 85 else 1.2  # the last rows around a pole are wedges
    assert metres({"lat": lat, "lon": lon}, {"lat": centre[0], "lon": centre[1]}) < limit * side_m


@given(st.floats(-89, 89), LONS, SIDES)
def test_cells_are_as_wide_as_they_are_high(lat, lon, side_m):
    cell = grid.cell_of(lat, lon, side_m)
    centre = grid.centre_of(cell, side_m)

    def same_cell(east, north):
        point = event(0, east * side_m, north * side_m, origin=centre)
        return grid.cell_of(point["lat"], point["lon"], side_m) == cell

    for east, north in (1, 0), (-1, 0), (0, 1), (0, -1):
        assert same_cell(0.48 * east, 0.48 * north)
        assert not same_cell(0.52 * east, 0.52 * north)


@given(st.floats(-88, 88), LONS, st.floats(-500, 500), st.floats(-500, 500))
def test_short_distances_match_the_haversine(lat, lon, east_m, north_m):
    to = event(0, east_m, north_m, origin=(lat, lon))
    ours = grid.distance_m(lat, lon, to["lat"], to["lon"], grid.shrink_at(lat))
    assert abs(ours - metres({"lat": lat, "lon": lon}, to)) < 1
