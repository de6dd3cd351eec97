// Shows the log of releases, newest first: each version's state, its verdict, and the evidence for it.

import { watch } from "./api.js";
import { fill, h } from "./dom.js";
import { count, number, percent, plural, time } from "./format.js";
import { link } from "./links.js";
import { empty, pager, status } from "./widgets.js";

const FAULTS = { malformed: "Malformed", cut_off: "Cut off", unrated: "Unrated", unanswered: "Unanswered" };

export function releasesPage(root) {
  return (parameters, signal) => watch("releases", parameters, signal, (data) => {
    const any = data.versions.length > 0;
    fill(root,
      h("div.toolbar",
        h("h1", "Releases"),
        any && h("span", h("b", data.live), " is live", data.candidate && [", and ", h("b", data.candidate), " is on trial"], "."),
        h("div.end", pager(data)),
      ),
      any ? data.versions.map(versionCard) : empty("No releases", h("code", "rolltap train --follow"), " proposes them, as it learns from an app's ratings."),
      any && h("p.muted", "A conversation counts once it has ended, with the mean of its ratings, or else with its reward. To go back to an earlier release, run ",
        h("code", "rolltap rollback STORE VERSION"), "."),
    );
  });
}

function versionCard({ version, state, proposed, judged, validations, users }) {
  const rival = judged?.rival_evidence && `v${judged.rival}`;
  const lines = [
    judged?.evidence && line(`At the verdict: ${version}`, judged.evidence),
    rival && line(`At the verdict: ${rival}`, judged.rival_evidence),
    ...Object.entries(validations).map(([digest, evidence]) =>
      line(["Held out ", h("span.mono.muted", { title: "Only results with the same digest of tasks and scoring can be compared" }, digest.slice(0, 6))], evidence)),
    users && line(h("a", { href: link("sessions", { served: version }) }, `Users: ${plural(users.unrated.count, "conversation")}`), users),
  ].filter(Boolean);
  return h("section.card.release", { "data-state": state, "aria-label": version },
    h("div.toolbar",
      h("h2", version),
      status(state),
      h("span.muted", proposed ? `From v${proposed.parent}, at step ${count(proposed.step)} of ${proposed.run_id} · ${time(proposed.at)}` : "The model as it was given"),
      h("a.end", { href: link("sessions", { version }) }, "All its sessions"),
    ),
    judged && h("p.text", h("b.verdict", judged.state), h("span.muted", ` ${time(judged.at)} `), judged.reason),
    state === "candidate" && h("p", proposed.share ? `It gets ${percent(proposed.share)} of new conversations while its trainer runs.` : "It is being validated, and no user gets it."),
    lines.length > 0 && h("div.evidence", h("table",
      h("thead", h("tr", ["Evidence", "Mean", "Scored", ...Object.values(FAULTS)].map((name) => h("th", name)))),
      h("tbody", lines),
    )),
  );
}

function line(name, evidence) {
  const mean = (measure) => (measure.count ? measure.mean : null);
  return h("tr",
    h("th", { scope: "row" }, name),
    h("td", h("b", number(mean(evidence.reward)))),
    h("td", `${count(evidence.reward.count)} of ${count(evidence.unrated.count)}`),
    Object.keys(FAULTS).map((fault) => h("td", { title: fault === "unanswered" ? "The share of calls in a trial that failed or were stopped" : "A share of the replies" }, percent(mean(evidence[fault])))),
  );
}
