"""The figures that the papers report, to be shown beside those of an evaluation."""

from roamcast.models.settings import ZONE_SIDES_M

# Tables 2 to 4 of Tang et al. (2022), for HGARN on Foursquare NYC, by our name for their moves.
HGARN = {
    "all": {"recall@1": 0.273, "recall@5": 0.520, "recall@10": 0.575}
    | {"ndcg@5": 0.405, "ndcg@10": 0.423},
    "returns": {"recall@1": 0.319, "recall@5": 0.633, "recall@10": 0.713}
    | {"ndcg@5": 0.487, "ndcg@10": 0.514},
    "among_unvisited_new_category": {"recall@10": 0.102, "recall@20": 0.135}
    | {"ndcg@10": 0.054, "ndcg@20": 0.062},
}
# Tables 3 and 4 of Amichi et al. (2021), over Geolife and two closed data sets. Each row has a
# figure for each of `ZONE_SIDES_M`.
_AMICHI = {
    "table_3": {
        "stmp": (0.39, 0.41, 0.50, 0.63),
        "stmp (0.2)": (0.26, 0.28, 0.35, 0.44),
        "stmp (0.4)": (0.10, 0.11, 0.14, 0.18),
        "stmp (0.6)": (0.03, 0.03, 0.05, 0.06),
        "ieip": (0.34, 0.36, 0.45, 0.58),
        "ieip (0.2)": (0.22, 0.24, 0.32, 0.40),
        "ieip (0.4)": (0.09, 0.09, 0.12, 0.16),
        "ieip (0.6)": (0.02, 0.02, 0.04, 0.05),
    },
    "table_4": {
        "stmp": (0.17, 0.17, 0.16, 0.14),
        "stmp (0.2)": (0.11, 0.11, 0.11, 0.10),
        "stmp (0.4)": (0.03, 0.05, 0.05, 0.04),
        "stmp (0.6)": (0.01, 0.01, 0.02, 0.04),
        "ieip": (0.15, 0.16, 0.15, 0.14),
        "ieip (0.2)": (0.11, 0.11, 0.11, 0.10),
        "ieip (0.4)": (0.04, 0.04, 0.05, 0.04),
        "ieip (0.6)": (0.01, 0.01, 0.02, 0.02),
    },
}
AMICHI = {
    table: {name: dict(zip(map(str, ZONE_SIDES_M), row, strict=True)) for name, row in rows.items()}
    for table, rows in _AMICHI.items()
}
