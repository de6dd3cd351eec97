"""Conversations whose users rate single replies."""

from tests.support.rig import assistant, user


def regenerated(rig, key="s1", **sampling):
    """Hold a chat whose second reply is regenerated, and return the three replies' IDs."""
    rig.say("Hello.", "Lisbon.", "Madrid.")
    opening = [user(f"Hi, I am {key}.")]
    question = [*opening, assistant("Hello."), user("What is Spain's capital?")]
    bodies = [{"messages": messages} | sampling for messages in (opening, question, question)]
    return [rig.post(body, key).raise_for_status().json()["id"] for body in bodies]


def rate(rig, name, reward, **fields):
    rig.http.post(f"/sessions/{name}/reward", json={"reward": reward} | fields).raise_for_status()
