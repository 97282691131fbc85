"""Requests for a chat model, written by a language model for the benchmark of lookup."""

_NOTICE = (
    "The town library will be closed from Monday to Thursday next week while the heating system is "
    "replaced. Books that are due during the closure can be returned on Friday without a fine. The "
    "return box beside the main entrance stays open day and night. Members can still borrow "
    "electronic books through the website, and the reading group will meet in the school hall "
    "instead. We are sorry for the trouble, and we look forward to a warmer reading room."
)
_RIVER = (
    "The river rises in the northern hills and flows south for about two hundred kilometres before "
    "it reaches the sea. In spring, melting snow doubles its volume, and the meadows on its banks "
    "are often flooded. Farmers have used this rich soil for centuries to grow barley and beans. "
    "Three stone bridges cross the river, and the oldest of them still carries traffic. Salmon "
    "returned to the upper valley after the last paper mill was closed."
)
_REPORT = (
    "Last quarter the suport team recieved more than four thousand tickets, which is about twelve "
    "percent more than in the quarter before. Most of them was about the new billing page. The "
    "average time to a first reply fell from six hours to four, mainly becuase we added a second "
    "shift in the evening. Next quarter we plan to rewrite the help articles and to measure wether "
    "they reduce the number of tickets."
)
_FUNCTION = """def summarise(orders):
    total = 0
    largest = None
    for order in orders:
        price = order["quantity"] * order["unit_price"]
        total += price
        if largest is None or price > largest:
            largest = price
    average = total / len(orders) if orders else 0
    return {"total": total, "largest": largest, "average": average}"""
_CLASS = """class Stack:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)

    def pop(self):
        if not self.items:
            raise IndexError("the stack is empty")
        return self.items.pop()

    def peek(self):
        return self.items[-1]"""
_SETTINGS = """{
  "name": "inventory-service",
  "port": 8080,
  "database": {"host": "localhost", "port": 5432, "pool_size": 10, "timeout_seconds": 30},
  "logging": {"level": "info", "format": "json", "rotate_daily": true},
  "features": ["search", "export", "bulk_upload", "audit_trail"]
}"""
_QUERY = """SELECT customers.name, COUNT(orders.id) AS order_count, SUM(orders.total) AS revenue
FROM customers
JOIN orders ON orders.customer_id = customers.id
WHERE orders.created_at >= '2024-01-01' AND orders.status = 'paid'
GROUP BY customers.name
ORDER BY revenue DESC
LIMIT 10;"""

EDITS = [
    f"Repeat this notice, but change Thursday to Wednesday:\n\n{_NOTICE}",
    f"Copy this notice with each sentence as one bullet point:\n\n{_NOTICE}",
    f"Quote the following text word for word:\n\n{_RIVER}",
    f"Rewrite this text with 'stream' in place of 'river', and change nothing else:\n\n{_RIVER}",
    f"Correct the spelling in this text, and give the whole corrected text:\n\n{_REPORT}",
    f"Rename the variable `total` to `revenue` in this function:\n\n{_FUNCTION}",
    f"Add a docstring to this function, and show the whole function:\n\n{_FUNCTION}",
    f"Add a `size` method to this class, and show the whole class:\n\n{_CLASS}",
    f"Change the log level to debug, and show the whole file:\n\n{_SETTINGS}",
    f"Change the limit to 25, and show the whole query:\n\n{_QUERY}",
]
QUESTIONS = [
    "Why is the sky blue?",
    "How does a bill become a law in a parliamentary democracy?",
    "What should I pack for a week of hiking in autumn?",
    "Tell me a short story about a lighthouse keeper.",
    "How do vaccines work?",
    "What caused the fall of the Roman Empire?",
    "Give me some advice for my first job interview.",
    "What is the difference between weather and climate?",
    "How do I bake a simple loaf of bread?",
    "Why do people enjoy music?",
]
