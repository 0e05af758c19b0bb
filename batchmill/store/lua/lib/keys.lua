-- Every key that Batchmill keeps in Redis. A change to what they hold needs a new format version,
-- and a step in `migrate.lua`.

-- Owners and model names are users' text; a length in front keeps ("a:b", "c") from ("a", "b:c").
local function length_prefixed(text) return #text .. ':' .. text end

local FORMAT = 'batchmill:format'     -- string: the version of this layout and of the records
local LISTED = 'batchmill:batches'    -- zset in the order of ids: the listed batches
local EXPIRY = 'batchmill:expiry'     -- zset: batch -> when the sweep deletes it
local DEADLINES = 'batchmill:deadlines' -- zset: running batch -> when it expires
local ENDED = 'batchmill:ended'       -- zset: listed batch -> when it ended
local POSTPONED = 'batchmill:postponed' -- zset: batch -> when to look at its storage, or its owner's room, again
local RETRYING = 'batchmill:retrying' -- zset: batch -> when the lease on its retry ends
local PROGRAMS = 'batchmill:programs' -- zset: open batch -> when its program has been silent too long
local STORAGE = 'batchmill:storage'   -- string: the id of the storage for new batches, if any
local STORAGES = 'batchmill:storages' -- hash: a storage's id -> its URL
local KEYED = 'batchmill:keys'        -- hash: owner and key -> batch
local BACKLOG = 'batchmill:backlog'   -- hash: model name -> rows without a result
local LEASES = 'batchmill:leases'     -- zset: "batch:parcel" -> deadline
local TURN = 'batchmill:turn'         -- counter that orders whatever takes turns
local SERVICES = 'batchmill:services' -- hash: service -> JSON, with a deadline
local REPLICAS = 'batchmill:replicas' -- hash: replica -> JSON, with a deadline
local SERVED = 'batchmill:served'     -- hash whose keys are the model names ever served
local DAYS = 'batchmill:days'         -- zset: the days that have a ledger
local TOTALS = 'batchmill:ledger:totals' -- hash: JSON of [model or "", counter] -> total, ever
local SPEEDS = 'batchmill:served:paces' -- hash: model -> JSON of its measured speeds
local LIMITS = 'batchmill:limits'     -- hash: owner -> JSON of its weight and quotas
local ROOM = 'batchmill:served:room'  -- string, short-lived: JSON of the quotas that no config has to set
local REORDERING = 'batchmill:reordering' -- zset: waiting batches whose owners' limits may have changed
local OUT_OF_TOKENS = 'batchmill:out-of-tokens' -- zset: batch -> when its owner may have tokens again

-- string, short-lived: which of a service's routers works
local function leader_key(service) return 'batchmill:served:leader:' .. service end
-- hash, short-lived: API replica -> JSON of its part of a limit on an owner's open requests
local function slots_key(owner, kind) return 'batchmill:served:slots:' .. kind .. ':' .. owner end

-- The priority of direct answers, which is above any that a batch can have.
local DIRECT = 1000001

-- Rows and records are stored packed, or as a reference to an object in the batch's storage.
-- hash: state, settings and counters; "left:NAME" counts a model's rows without a result, and
-- "has_ids" is set if its rows' ids were stored apart. "uploader" is its owner from the start, and a
-- staged batch has "options". It is queued at its "level".
-- An admin leaves "granted" by raising its priority, "ceiling" by lowering it, and "admin_paused".
-- "setup:MARK:NAME" says how a model was set up when it took rows. A retry that is choosing its rows
-- is in "retry_order" (JSON), with "retry_id", "retry" (its lease's token) and "retry_next" (a
-- parcel). A streamed answer has "writer" (a lease's token) and "unbilled" (JSON). One with a "cache"
-- has "cache_id", "cache_note", "collected" (a place in its sealed list) and "collected_whole"; and
-- while it is staged, "saved" (JSON of what its known rows add to the ledger, by model name). A
-- program's has "program" (JSON of its progress), "heard", "unbegun" (JSON: a model name -> calls to
-- come), "open" while it takes more parcels, and "silent" or "over_quota" while that is so.
local function batch_key(batch) return 'batchmill:batch:' .. batch end
-- zset in the order of ids: an owner's listed batches
local function owned_key(owner) return 'batchmill:owned:' .. owner end
-- hash: parcel -> its rows; "parcel:name" -> its model's name; "parcel:seats" -> the seats that
-- its rows take on average, if not one; "parcel:reopened" -> the place in the sealed list where a
-- retry last put it; while it is reopened, "parcel:done" -> as in its work key, and "parcel:names" ->
-- JSON of the model names that it has yet to be queued for;
-- "labels" -> JSON of its submitter's notes; and "ids:GROUP"
-- -> the places and ids of the rows in a group of parcels. The rest can be done without: "facets"
-- -> JSON of the rows that have each facet; "facet:GROUP:NAME" -> a byte for each parcel of a group,
-- which counts its rows of that facet, or for the name "unindexed", is 1 while it has a gained key;
-- "history" -> JSON of marks of progress, and "history:due"
local function parcels_key(batch) return 'batchmill:parcels:' .. batch end
-- hash: parcel -> its records; of a reopened parcel, those that were kept
local function results_key(batch) return 'batchmill:results:' .. batch end
-- list: a parcel for each write to the results
local function sealed_key(batch) return 'batchmill:sealed:' .. batch end
-- list: "parcel:rows" waiting for a lease
local function todo_key(batch, name) return 'batchmill:todo:' .. batch .. ':' .. name end
-- list: the same, for the calls of rows that began on another model. They go before the above.
local function unplaced_key(batch, name) return 'batchmill:unplaced:' .. batch .. ':' .. name end
-- list: "parcel:rows:since:replica", for the calls whose contexts a replica has. They go before both.
local function begun_key(batch, name) return 'batchmill:begun:' .. batch .. ':' .. name end
-- set: parcels that have been claimed and are not sealed
local function open_key(batch) return 'batchmill:open:' .. batch end
-- hash for an open parcel: name, done (for each row 1 if it has a result, 0 if it is to run, or from
-- 2 up the place of its model in "parcel:names"), attempts, token, replica, bytes (of its records),
-- suspects and running (JSON: slot -> a suspicion), losses (leases that ran out) with a
-- "lost:TOKEN" for each, and unsealed if its records are too large to seal
local function work_key(batch, parcel) return 'batchmill:work:' .. batch .. ':' .. parcel end
-- list for an open parcel: its records so far
local function committed_key(batch, parcel) return 'batchmill:staged:' .. batch .. ':' .. parcel end
-- string for an open parcel: for each commit, a comma and JSON of facet -> rows gained
local function gained_key(batch, parcel) return 'batchmill:gained:' .. batch .. ':' .. parcel end
-- list for a streamed answer: what has been written of it
local function deltas_key(batch) return 'batchmill:deltas:' .. batch end
-- hash: "batch:parcel" -> its owner, for the direct answers that a replica holds
local function direct_key(replica) return 'batchmill:direct:' .. replica end
-- hash: "batch:parcel" -> rows that the replica has yet to commit
local function held_key(replica) return 'batchmill:held:' .. replica end
-- hash: "batch:parcel" -> its seats, for those of the above that have that field
local function seats_key(replica) return 'batchmill:seats:' .. replica end
-- hash, short-lived: owner -> how many more of its conversations the replica would take
local function room_key(replica) return 'batchmill:served:contexts:' .. replica end
-- list, short-lived: "batch:number,number", for conversations on the replica that are over
local function ends_key(replica) return 'batchmill:served:ends:' .. replica end
-- string, short-lived: the seats that stand empty in a replica of this model name
local function idle_key(name) return 'batchmill:idle:' .. name end
-- list, short-lived: what a claim took, for its replay
local function claim_key(token) return 'batchmill:claim:' .. token end
-- hash: JSON of [owner, model, counter] -> total; days count from 1970, in UTC
local function ledger_key(day) return 'batchmill:ledger:' .. day end
-- hash, short-lived: owner -> the tokens that count against its quota
local function spent_key(day) return 'batchmill:ledger:spent:' .. day end
-- hash: a batch, a ticket or a file -> its pending "rows", its "bytes" before compression, or what
-- it takes of Redis's "memory"; under "", the total
local function holdings_key(kind, owner) return 'batchmill:holdings:' .. kind .. ':' .. owner end
-- string, short-lived: JSON of model -> why it has the replicas that it has
local function scaling_key(service) return 'batchmill:served:scaling:' .. service end
-- zset: batch -> when its rows were queued, for each batch in a model name's backlog
local function waiting_key(name) return 'batchmill:waiting:' .. name end
-- A model name's queue has three tiers. zset: the levels that have work
local function levels_key(name) return 'batchmill:priorities:' .. name end
-- zset: owner -> its last turn
local function owners_key(name, level) return 'batchmill:owners:' .. level .. ':' .. name end
-- zset: batch -> its place, by priority and then by turn
local function turns_key(name, level, owner) return 'batchmill:turns:' .. level .. ':' .. length_prefixed(name) .. owner end
-- hash, while rows wait for a model: owner -> the work done for it, in tokens; under "", the least
local function shares_key(model) return 'batchmill:served:shares:' .. model end

-- The HTTP API's files and tickets.
local FILE_EXPIRY = 'batchmill:file-expiry'     -- zset: file -> when the sweep deletes it
local FILE_AGES = 'batchmill:file-ages'         -- zset: file -> when it was uploaded or last used
local VALIDATING = 'batchmill:validating'       -- zset: ticket -> when its validator's lease ends
local TICKET_AGES = 'batchmill:ticket-ages'     -- zset: ticket with no batch to come -> since when
-- hash: state (uploading, ready or deleting), storage, readers (tickets that are validating it),
-- uploader, and once ready, owner, filename, bytes, chunks, created and optionally expires
local function file_key(file) return 'batchmill:file:' .. file end
-- hash: a part -> JSON, for a file that has "declared" and "opened"
local function parts_key(file) return 'batchmill:parts:' .. file end
-- hash: a chunk's name -> its bytes, packed, or a reference; and "at:NUMBER" -> the name of the
-- file's chunk of that number, without which the name is the number
local function chunks_key(file) return 'batchmill:chunks:' .. file end
-- zset in the order of ids: the files that are ready
local function files_key(owner) return 'batchmill:files:' .. owner end
-- hash: state (validating, accepted, failed, cancelled or retired), owner, file, order (the
-- request; opaque), created, expires, and optionally key, keep_ms, token (its validator's), ended,
-- tries, errors (of the last try; opaque) and final (a retired batch's fields, as JSON)
local function ticket_key(batch) return 'batchmill:ticket:' .. batch end

-- Caches of answers.
local CACHES = 'batchmill:caches'               -- zset in the order of ids: the caches that can be used
local CACHE_NAMES = 'batchmill:cache-names'     -- hash: owner and name -> cache
local CACHE_AGES = 'batchmill:cache-ages'       -- zset: cache -> when it was last used; 0 while it is deleted
local SEGMENT_AGES = 'batchmill:segment-ages'   -- zset: the same for each segment
local UNCOLLECTED = 'batchmill:uncollected'     -- zset: batch -> when to look for answers that its cache lacks
local QUESTIONS = 'batchmill:served:questions'  -- hash, short-lived: a token -> the model name whose identity is wanted
-- string, short-lived: the answer to one of those
local function identity_key(token) return 'batchmill:served:identity:' .. token end
-- zset in the order of ids: an owner's caches
local function caches_key(owner) return 'batchmill:owned-caches:' .. owner end
-- hash: owner, name, created, entries, writes, writer (a lease's token), writer_until, and
-- "open:KIND" -> the latest segment of that kind
local function cache_key(cache) return 'batchmill:cache:' .. cache end
-- set: its batches that are among the uncollected
local function filling_key(cache) return 'batchmill:filling:' .. cache end
-- zset in the order of ids: its segments
local function segments_key(cache) return 'batchmill:segments:' .. cache end
-- hash: cache, kind, origin and request (JSON), storage, entries, blocks, bytes, memory, written
-- (its cache's writes by then), deleting; and packed or as references, index and each block by number
local function segment_key(segment) return 'batchmill:segment:' .. segment end
