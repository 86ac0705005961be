"""The map commands on simulated surveys with percentages or a carried hotspot."""

import numpy as np
import pandas as pd


def test_percent_survey_needs_rssi_format_and_then_matches_dbm(cli, office):
    for name, source in (("survey", office.survey), ("scans", office.scans)):
        table = pd.read_csv(source)
        columns = table.filter(like="ap").columns
        table[columns] = table[columns].clip(-99, -50)
        table.to_csv(f"{name}_dbm.csv", index=False)
        table[columns] = 2 * (table[columns] + 100)
        table.to_csv(f"{name}_percent.csv", index=False)
    build = ("map", "build", "--method", "knn")
    assert "--rssi-format percent" in cli(*build, "survey_percent.csv", "-o", "a.map", status=2).err
    cli(*build, "survey_percent.csv", "-o", "a.map", "--rssi-format", "percent")
    cli(*build, "survey_dbm.csv", "-o", "b.map")
    assert "--rssi-format percent" in cli("locate", "a.map", "scans_percent.csv", status=2).err
    expected = cli("locate", "b.map", "scans_dbm.csv").out
    assert cli("locate", "a.map", "scans_percent.csv", "--rssi-format", "percent").out == expected


def test_carried_hotspot_is_never_best_server(cli, office):
    survey = pd.read_csv(office.survey)
    survey.assign(hotspot=np.random.default_rng(0).normal(-30, 2, len(survey)).round()).to_csv("s.csv", index=False)
    assert cli("map", "build", "s.csv", "-o", "a.map", "--method", "knn").err.count("'hotspot' is equally strong") == 1
    cli("map", "export", "a.map", "--cell", 2, "-o", "grid.csv")
    best_servers = set(pd.read_csv("grid.csv").best_server)
    assert len(best_servers) > 1
    assert "hotspot" not in best_servers
