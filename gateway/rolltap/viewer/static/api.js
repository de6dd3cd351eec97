// Asks the server, with the admin key if it wants one, and keeps asking while a page is open.

import { query } from "./links.js";

const POLL_MS = 2000;
const HURRIED_MS = 100;
const KEY = "rolltap-admin-key";

let asking = null;

function askForKey(refused) {
  const dialog = document.querySelector("#key-dialog");
  const input = dialog.querySelector("input");
  asking ??= new Promise((resolve) => {
    dialog.querySelector("[role=alert]").textContent = refused ? "That is not the admin key." : "";
    input.value = "";
    dialog.querySelector("form").onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(KEY, input.value.trim());
      dialog.close();
    };
    dialog.onclose = () => {
      asking = null;
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

// A header takes bytes, and the server compares those of UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

async function send(address, options) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const headers = key ? { Authorization: `Bearer ${asBytes(key)}` } : {};
    const response = await fetch(address, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("The server does not answer. Is it still running?");
    });
    if (response.ok) return response;
    if (response.status === 401) {
      await askForKey(key !== null);
      continue;
    }
    const { error } = await response.json().catch(() => ({}));
    throw Object.assign(new Error(error?.message ?? `The server answered ${response.status}.`), { code: error?.code });
  }
}

export const request = (name, parameters, options = {}) => send(`api/${name}${query(parameters)}`, options);
export const get = async (name, parameters, signal) => (await request(name, parameters, { signal })).json();

const announce = (name, detail) => dispatchEvent(new CustomEvent(name, { detail }));

// This counts the page's own changes to the store, which are shown without waiting for the next poll.
let changes = 0;
let wake = () => {};

export async function postReward(id, body) {
  await send(`../sessions/${encodeURIComponent(id)}/reward`, { method: "POST", body: JSON.stringify(body) });
  changes++;
  wake();
}

async function pause(milliseconds) {
  await new Promise((resolve) => setTimeout((wake = resolve), milliseconds));
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/**
 * Call `draw` with the answer, and again whenever it changes, until the page is left.
 * Call `clear` whenever the store does not have what was asked for.
 */
export async function watch(name, parameters, signal, draw, clear) {
  let drawn = null;
  function failed(error) {
    if (error.code === "not_in_store") {
      drawn = null;
      clear?.();
    }
    throw error;
  }
  while (!signal.aborted) {
    const changesSeen = changes;
    let hurry;
    try {
      const { store, ...data } = await get(name, parameters, signal).catch(failed);
      announce("store", store);
      announce("trouble", null);
      hurry = store.progress !== null || typeof data.searched === "number";
      // An empty store and one that is still being read look the same but for the store's state.
      const text = JSON.stringify([data, store.sessions === 0, store.progress === null]);
      if (text !== drawn) {
        await draw(data, store);
        announce("drawn");
      }
      drawn = text;
    } catch (error) {
      if (signal.aborted) return;
      announce("trouble", error);
      hurry = error.code === "still_reading";
    }
    if (!signal.aborted) await pause(hurry || changes !== changesSeen ? HURRIED_MS : POLL_MS);
  }
}
