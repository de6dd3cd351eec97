// All of a page's state is in the address, after the #, so that a link shows others the same thing.

export function query(parameters) {
  const entries = Object.entries(parameters).filter(([, value]) => value !== null && value !== undefined && value !== "");
  return entries.length ? `?${new URLSearchParams(entries)}` : "";
}

export const link = (page, parameters = {}) => `#/${page}${query(parameters)}`;
export const sessionLink = (id, more = {}) => link("session", { id, ...more });
export const groupLink = ({ group_id, run_id, split }) => link("group", { group_id, run_id, split });
export const taskLink = ({ task_id, run_id, split }) => link("task", { task_id, run_id, split });

export function current() {
  const [, page, rest] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash);
  return { page, parameters: Object.fromEntries(new URLSearchParams(rest)) };
}

/** Return the link to this page with some parameters changed. Null drops a parameter. */
export function changed(changes) {
  const { page, parameters } = current();
  return link(page, { ...parameters, ...changes });
}

const LIST = "rolltap-list";

/** Note the address of the list, so that the way back to it keeps its filters. */
export const rememberList = () => sessionStorage.setItem(LIST, changed({}));
export const listLink = () => sessionStorage.getItem(LIST) ?? link("sessions");

export function go(address) {
  location.hash = address;
}
