"""The report of `evaluate`, in headless Chromium."""

from dataclasses import replace

import orjson
import polars as pl
import pytest
from playwright.sync_api import expect

from roamcast.evaluation import amichi_protocol, hgarn_protocol, report, results, text
from roamcast.evaluation.protocol import stream_trial
from roamcast.evaluation.report import charts
from roamcast.models.settings import Settings
from roamcast.simulation import simulate
from roamcast.traces import table
from roamcast.traces.read import read
from tests.support.browser import MARKUP
from tests.support.helpers import roamcast


def shown(page, folder, protocol, trial, names):
    found = results.evaluate(protocol, replace(trial, sampled=True), names)
    (path := folder / "report.html").write_bytes(report.page(found, [f"{n}.csv" for n in range(5)]))
    page.goto(path.as_uri())
    return found


def test_the_report_stands_alone_and_changes_no_figure(page, town, tmp_path):
    trace, report = tmp_path / "town.parquet", tmp_path / "report.html"
    pl.read_parquet(town).with_columns(pl.col("user") + MARKUP).write_parquet(trace)
    command = "evaluate", trace, "--json", "--model", "adaptive", "--model", "markov"
    figures = roamcast(*command, "--report", report).lines
    assert figures == roamcast(*command).lines
    page.goto(report.as_uri())
    adaptive = orjson.loads(figures[0])["moments"]["arrived"]["adaptive"]
    expect(page.locator("tr").nth(1)).to_contain_text(
        f"{adaptive['places']['all']['recall@1']['value']:.1%}"
    )
    assert page.locator("svg.chart").count() == 6
    assert MARKUP in page.locator("circle.faint title").first.text_content()
    assert not page.errors and page.asked == [report.as_uri()]

    page.set_viewport_size({"width": 390, "height": 664})
    page.locator(".wide").first.evaluate("(wide) => wide.scrollBy(1000, 0)")
    assert page.locator(".wide").first.evaluate("(wide) => wide.scrollLeft") > 0
    assert page.locator("td").first.bounding_box()["x"] >= 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.set_viewport_size({"width": 700, "height": 1000})  # This is the printed width of A4.
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") <= 700
    assert page.locator(".wide").evaluate_all("(all) => all.every((w) => w.scrollWidth <= 700)")
    fills = (
        page.locator(".key")
        .first.locator("circle")
        .evaluate_all("(all) => all.map((c) => getComputedStyle(c).fill)")
    )
    assert len(set(fills)) == 2


@pytest.mark.parametrize(("days", "n_charts"), [(2, 0), (21, 1)])
def test_one_person_is_told_what_cannot_be_judged(page, town, tmp_path, days, n_charts):
    rows = read([town]).rows.filter(
        pl.col("time") < simulate.START_MS + days * 86_400_000, user="user-1"
    )
    found = shown(page, tmp_path, "stream", stream_trial(rows, Settings()), ["adaptive", "markov"])
    for words in "no intervals", "cannot be ranked":
        expect(page.locator("#limits")).to_contain_text(words)
        assert words in text.report(found.figures)
    assert "best first guess" not in page.content() and not page.locator(".best, td small").count()
    assert (
        page.get_by_text("Accuracy over time").count()
        == n_charts
        == page.locator("svg.chart").count()
    )
    for words in "4.csv", "--zone-m 1000", "--explore-threshold 0", "Matthews":
        expect(page.locator("body")).to_contain_text(words)


def test_the_tables_of_hgarns_paper(page, check_ins, tmp_path):
    trial = hgarn_protocol.trial(read([check_ins]).rows, Settings(), early=True)
    found = shown(page, tmp_path, "hgarn", trial, ["markov", "decayed"])
    ndcg = found.figures["moments"]["arrived"]["decayed"]["places"]["returns"]["ndcg@10"]["value"]
    recurring = page.locator("h3:has-text('Table 3') + .wide tr")
    expect(recurring.nth(2).locator("td").last).to_have_text(f"{ndcg:.3f}")
    expect(recurring.last.locator("td").last).to_have_text("0.514")
    expect(page.locator("p").first).to_contain_text("--early")
    held_out = trial.visits.filter("held_out").select("user", next_time="time")
    assert (
        len(found.throughout) and found.throughout.join(held_out, ["user", "next_time"]).is_empty()
    )


def test_the_tables_of_amichis_paper_and_charts_that_weigh_users_alike(page, tmp_path):
    rows = pl.concat(simulate.fixes_of(life, 900) for life in simulate.lives(3, 29, seed=1))
    trial = amichi_protocol.trial(table.in_time_order(rows), Settings(), day_records=90)
    found = shown(page, tmp_path, "amichi", trial, ["frequent"])
    ours = found.figures["paper"]["table_3"]["stmp"]["1000"]["value"]
    cell = page.locator("h3:has-text('Table 3') + p + .wide td").nth(2)
    expect(cell).to_have_text(f"{ours:.2f} 0.41")
    (line,) = charts.of(found)["zone"].lines
    hits = found.figures["moments"]["given"]["frequent"]["zone"]["hits"]["value"]
    assert (
        dict(line)[1]
        == pytest.approx(hits)
        != found.rows.filter("next_explored")["zone_hit"].mean()
    )


def test_the_ids_of_a_persons_own_places_are_not_shown(page, tmp_path):
    rows = table.in_time_order(pl.concat(map(simulate.stays_of, simulate.lives(1, 21, 0))))
    trial = stream_trial(rows.with_columns(pl.col("place") + "-address"), Settings())
    found = shown(page, tmp_path, "stream", trial, ["adaptive"])
    assert any("-address" in place for place in found.figures["outlook"]["arrivals"])
    assert "Place 1" in page.content() and "-address" not in page.content()
