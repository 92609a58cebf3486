-- Returns the bytecode of `source`, or nil and the syntax error. It runs in a runtime of its own.

local source, chunk_name = ...

-- A collection during parsing can free the chunk's name (CVE-2025-49844).
collectgarbage("stop")
local chunk, message = loadstring(source, chunk_name)
return chunk and string.dump(chunk), message
