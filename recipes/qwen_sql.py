"""Teach Qwen2.5-Coder-1.5B to answer questions about a shop in SQL."""

import itertools
import random

from kit import GRPO, Data, Lora, Model, Recipe, rewards

CITIES = ["Lima", "Oslo", "Cairo", "Paris", "Tokyo", "Dublin"]
KINDS = ["book", "game", "tool", "plant", "lamp"]
TABLES = """CREATE TABLE customer(id INT, name TEXT, city TEXT);
CREATE TABLE product(id INT, name TEXT, kind TEXT, price INT);
CREATE TABLE purchase(customer_id INT, product_id INT, quantity INT, year INT);"""
SALES = "purchase JOIN customer ON customer.id = customer_id JOIN product ON product.id = product_id"
QUESTIONS = {
    "How many {kind} items did customers in {city} buy in {year}, in total?": (
        "SELECT SUM(quantity) FROM {sales} WHERE kind = '{kind}' AND city = '{city}' AND year = {year}"
    ),
    "Name, once each, the customers in {city} who bought a {kind} in {year}.": (
        "SELECT DISTINCT customer.name FROM {sales} WHERE kind = '{kind}' AND city = '{city}' AND year = {year}"
    ),
    "For each kind of product, give the kind and what customers in {city} spent on it in {year}.": (
        "SELECT kind, SUM(quantity * price) FROM {sales} WHERE city = '{city}' AND year = {year} GROUP BY kind"
    ),
    "Name the {kind} products that sold in {city} since {year}, once each, from the dearest to the cheapest.": (
        "SELECT DISTINCT product.name FROM {sales} WHERE kind = '{kind}' AND city = '{city}' AND year >= {year} "
        "ORDER BY price DESC"
    ),
}


def shop() -> str:
    """Enough rows that a wrong query seldom gives the right ones. Prices differ, so their order has no ties."""
    pick = random.Random(0)
    prices = pick.sample(range(5, 200), 30)
    rows = {
        "customer": [(i, f"Customer {i}", CITIES[i % 6]) for i in range(60)],
        "product": [(i, f"Product {i}", KINDS[i % 5], prices[i]) for i in range(30)],
        "purchase": [(pick.randrange(60), pick.randrange(30), pick.randint(1, 9), 2021 + i % 4) for i in range(1200)],
    }
    return TABLES + "".join(f"INSERT INTO {table} VALUES {str(values)[1:-1]};" for table, values in rows.items())


def questions() -> list[dict]:
    database, rows = shop(), {}
    for (question, query), city, kind, year in itertools.product(QUESTIONS.items(), CITIES, KINDS, range(2021, 2025)):
        values = {"city": city, "kind": kind, "year": year, "sales": SALES}
        prompt = question.format(**values)
        rows[prompt] = {"prompt": prompt, "answer": query.format(**values), "database": database}
    return list(rows.values())


recipe = Recipe(
    model=Model("Qwen/Qwen2.5-Coder-1.5B-Instruct", bits=16, lora=Lora(rank=16, alpha=32)),
    data=Data(questions(), system=f"Reply with one SQLite query in a ```sql block. The tables:\n{TABLES}"),
    rewards=[rewards.sql("database")],
    grpo=GRPO(steps=200, group_size=8, prompts_per_step=4, max_prompt_tokens=256, max_new_tokens=256),
)
