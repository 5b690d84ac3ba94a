// The room that is left for sessions.

import { stat } from "./dom.js";
import { bytes } from "./format.js";

const PLACES = { redis: "Redis", folder: "A folder", s3: "S3" };

const room = (label, free, without) => (free === null ? stat(label, "–", without) : stat(label, bytes(free)));

export const storageStats = ({ blobs, redis_used_bytes, redis_free_bytes, disk_free_bytes }) => [
  room("Left on disk", disk_free_bytes, "no disk of its own"),
  room("Left in Redis", redis_free_bytes, "no maxmemory is set"),
  stat("Used in Redis", bytes(redis_used_bytes)),
  stat("Large bodies go to", PLACES[blobs] ?? blobs),
];
