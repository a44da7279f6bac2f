"""Run one day of a retraining job on the flights. docs/retraining.md explains each step."""

from datetime import date, timedelta

import pyarrow.compute as pc
from flights import read_flights

import dtrees


def main(today: date = date(2013, 6, 30), window_days: int = 60) -> None:
    flights, day = read_flights(), pc.field("date")
    data = dtrees.ingest(flights.filter(day <= today), "flight-history", overwrite=True)

    # With `replace`, a day that is loaded twice is stored once.
    data.append(flights.filter(day == today), replace=day == today)
    data.delete(day <= today - timedelta(days=180))
    window = data.filter(day > today - timedelta(days=window_days))
    train, last_week = window.split(by="date", at=today - timedelta(days=6))
    print(f"{len(data):,} flights: {len(train):,} to train on and {len(last_week):,} to validate")

    model = dtrees.GradientBoostingClassifier(learning_rate=0.2)
    model.fit(train, "late", drop=["date", "month"], eval_set=(last_week, "late"))
    print(model.evaluate(last_week, "late", metrics=["log_loss", "roc_auc"], by="date"))
    print(model.check_drift(last_week))

    tomorrow = flights.filter(day == today + timedelta(days=1))
    model.predict_to(tomorrow, "tomorrow.parquet", keep=["carrier", "dest"], overwrite=True)


if __name__ == "__main__":
    main()
