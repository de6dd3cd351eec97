"""Writes finance.sqlite, with the accounts of invented companies, and tasks.jsonl, with questions on them."""

import json
import random
import sqlite3
from itertools import product
from pathlib import Path

STEMS = "Arvel Brimmo Corvath Dunmere Elvask Fennow Galdry Hovrin Istrel Jorvane".split()
SECTORS = ["Energy", "Foods", "Freight", "Software"]
YEARS = range(2021, 2026)
SYSTEM = "Look the figures up with the query tool. End with `Answer: NUMBER`."
dice = random.Random(0)

Path("finance.sqlite").unlink(missing_ok=True)
database = sqlite3.connect("finance.sqlite")
database.execute("CREATE TABLE companies (company TEXT, sector TEXT, employees INT)")
database.execute("CREATE TABLE accounts (company TEXT, year INT, revenue INT, costs INT, debt INT)")
questions = []
for stem, sector in product(STEMS, SECTORS):
    company = f"{stem} {sector}"
    database.execute("INSERT INTO companies VALUES (?, ?, ?)", (company, sector, dice.randint(5, 60)))
    for year in YEARS:
        revenue = dice.randint(200_000, 990_000)
        figures = (revenue, dice.randint(revenue // 2, revenue - 10_000), dice.randint(10_000, 500_000))
        database.execute("INSERT INTO accounts VALUES (?, ?, ?, ?, ?)", (company, year, *figures))
    year, column = dice.choice(YEARS), dice.choice(["revenue", "debt"])
    its = f"FROM accounts WHERE company = '{company}'"
    questions += [
        (f"What was the {column} of {company} in {year}?", f"SELECT {column} {its} AND year = {year}"),
        (f"What profit did {company} make in {year}?", f"SELECT revenue - costs {its} AND year = {year}"),
        (f"What was the highest {column} of {company} in any year?", f"SELECT max({column}) {its}"),
        (f"What were the total costs of {company} after 2022?", f"SELECT sum(costs) {its} AND year > 2022"),
    ]
for sector, year in product(SECTORS, YEARS):
    joined = f"FROM accounts JOIN companies USING (company) WHERE sector = '{sector}' AND year = {year}"
    questions += [
        (f"What was the total revenue of the {sector} sector in {year}?", f"SELECT sum(revenue) {joined}"),
        (
            f"In {year}, what was the debt of the {sector} company with the highest revenue?",
            f"SELECT debt {joined} ORDER BY revenue DESC",
        ),
    ]
database.commit()

dice.shuffle(questions)
with Path("tasks.jsonl").open("w") as tasks:
    for question, sql in questions:
        [answer] = database.execute(sql).fetchone()
        print(json.dumps({"system": SYSTEM, "question": question, "answer": answer}), file=tasks)
