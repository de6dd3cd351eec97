"""The shop's orders. The tools do not enforce policy.md: keeping to it is what the model learns."""

from typing import Any


class Tools:
    """Each rollout gets one of these. Its methods are the tools, and its attributes are the final state."""

    def __init__(self, task: dict[str, Any]) -> None:
        self.orders = task["orders"]
        self._email = task["email"]

    def list_orders(self, email: str) -> dict[str, Any]:
        """List a customer's orders, by their IDs."""
        if email.strip().lower() != self._email:
            raise ValueError("No customer has that email address.")
        return self.orders

    def cancel(self, order_id: str) -> str:
        """Cancel an order."""
        return self._change(order_id, status="cancelled")

    def redirect(self, order_id: str, address: str) -> str:
        """Send an order to another address, such as 12 Mill Lane."""
        return self._change(order_id, status="redirected", address=address.strip(" .").title())

    def refund(self, order_id: str) -> str:
        """Pay an order's price back."""
        return self._change(order_id, status="refunded")

    def give_voucher(self, order_id: str) -> str:
        """Take an order back for a voucher."""
        return self._change(order_id, status="exchanged for a voucher")

    def _change(self, order_id: str, **fields: str) -> str:
        if order_id not in self.orders:
            raise ValueError("No order has that ID.")
        order = self.orders[order_id]
        # A change is final, so that a forbidden one cannot be covered up.
        if order["status"] not in ("pending", "shipped", "delivered"):
            raise ValueError(f"The order is {order['status']} already.")
        order.update(fields)
        return f"The order is now {order['status']}."
