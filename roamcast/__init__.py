"""roamcast: location events in, a forecast out for every move."""
