/** Asks the server what it serves, and shows the views for that. */

import { explain, request } from "./api.js";
import { enterChat, startChat } from "./chat.js";
import { find, pause, setText } from "./dom.js";
import { watchMeters } from "./meters.js";
import { offerPictures } from "./pictures.js";
import { enterVideo, startVideo } from "./video.js";

const RETRY_MILLISECONDS = 2000;

/** @returns {Promise<{ id: string, context_length: number | null, input_modalities?: string[] }[]>} */
async function listModels() {
  for (; ; await pause(RETRY_MILLISECONDS)) {
    try {
      return (await (await request("v1/models")).json()).data;
    } catch (error) {
      setText(find("#connection", HTMLElement), explain(error));
    }
  }
}

const models = await listModels();
const [text, video] = [true, false].map((isText) => models.find((model) => isText === (model.context_length !== null)));
const views = [
  { name: "chat", model: text, start: startChat, enter: enterChat },
  { name: "video", model: video, start: startVideo, enter: enterVideo },
].filter((view) => view.model);

function showView() {
  const current = views.find((view) => location.hash === `#${view.name}`) ?? views[0];
  for (const view of views) {
    find(`#${view.name}-view`, HTMLElement).hidden = view !== current;
    Object.assign(find(`#${view.name}-link`, HTMLElement), { hidden: false, ariaCurrent: String(view === current) });
  }
  setText(find("#model", HTMLElement), current?.model?.id ?? "");
  current?.enter();
}

for (const view of views) void view.start();
if (text?.input_modalities?.includes("image")) offerPictures();
addEventListener("hashchange", showView);
showView();
void watchMeters(text !== undefined);
