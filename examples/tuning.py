"""Tune hyperparameters with Optuna. Every trial trains on views of one ingested dataset."""

import tempfile
from pathlib import Path

import optuna
from clicks import write_clicks

import dtrees


def main(n_rows: int = 200_000, n_trials: int = 20) -> None:
    with tempfile.TemporaryDirectory() as directory:
        files = write_clicks(Path(directory, "files"), n_rows)
        dataset = dtrees.ingest(files, Path(directory, "dataset"))
        train, test = dataset.split(test_size=0.2)

        def make_model(parameters: dict) -> dtrees.GradientBoostingClassifier:
            return dtrees.GradientBoostingClassifier(n_estimators=60, **parameters)

        def objective(trial: optuna.Trial) -> float:
            trial.suggest_int("max_depth", 2, 8)
            trial.suggest_float("learning_rate", 0.03, 0.5, log=True)
            trial.suggest_float("reg_lambda", 0.1, 100, log=True)
            model = make_model(trial.params)
            scores = dtrees.cross_validate(model, train, "clicked", cv=3, drop=["id"])
            return scores["log_loss"].mean()

        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
        study.optimize(objective, n_trials)
        best_model = make_model(study.best_params).fit(train, "clicked", drop=["id"])
        print(f"Best parameters: {study.best_params}")
        print(best_model.evaluate(test, "clicked"))


if __name__ == "__main__":
    main()
