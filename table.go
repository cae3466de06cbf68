package headrace

import "fmt"

// A Location is where a region's bytes lie.
type Location uint8

// The locations.
const (
	Host Location = iota // memory that the engine allocated, or the caller's own
	File
	GPU
)

var locationNames = []string{"host", "file", "gpu"}

func (l Location) String() string { return nameOf(locationNames, l) }

// Features is what a transport offers for a pair of locations. Every supported
// pair can be read and written in batches, with notifications.
type Features struct {
	// CrossHost: the peer may be on another machine.
	CrossHost bool
	// Encryptable: the payload can go through TLS.
	Encryptable bool
	// DirectRead, DirectWrite: the bytes can move without the peer's CPU. Where
	// the system refuses that, as past the memlock limit, the peer's engine moves
	// them over the same transport. Result.Direct says which happened.
	DirectRead, DirectWrite bool
	// Staged: a GPU's bytes go through pinned host memory. So they do for other
	// pairs, where CUDA IPC or GPUDirect RDMA does not work.
	Staged bool
}

type pair struct {
	transport     Transport
	local, remote Location
}

// table is every supported pair.
var table = map[pair]Features{
	{SharedMemory, Host, Host}: {DirectRead: true},
	{SharedMemory, Host, File}: {},
	{SharedMemory, File, Host}: {},
	{SharedMemory, File, File}: {},
	{SharedMemory, GPU, GPU}:   {DirectRead: true}, // by CUDA IPC, as are writes
	{SharedMemory, GPU, Host}:  {DirectRead: true, Staged: true},
	{SharedMemory, Host, GPU}:  {Staged: true},
	{SharedMemory, GPU, File}:  {Staged: true},
	{SharedMemory, File, GPU}:  {Staged: true},

	{RDMA, Host, Host}: {CrossHost: true, DirectRead: true, DirectWrite: true},
	{RDMA, Host, File}: {CrossHost: true},
	{RDMA, File, Host}: {CrossHost: true},
	{RDMA, File, File}: {CrossHost: true},
	{RDMA, GPU, GPU}:   {CrossHost: true, DirectRead: true, DirectWrite: true}, // by GPUDirect
	{RDMA, GPU, Host}:  {CrossHost: true, DirectRead: true, DirectWrite: true},
	{RDMA, Host, GPU}:  {CrossHost: true, DirectRead: true, DirectWrite: true},
	{RDMA, GPU, File}:  {CrossHost: true, Staged: true},
	{RDMA, File, GPU}:  {CrossHost: true, Staged: true},

	{TCP, Host, Host}: {CrossHost: true, Encryptable: true},
	{TCP, Host, File}: {CrossHost: true, Encryptable: true},
	{TCP, File, Host}: {CrossHost: true, Encryptable: true},
	{TCP, File, File}: {CrossHost: true, Encryptable: true},
	{TCP, GPU, GPU}:   {CrossHost: true, Encryptable: true, Staged: true},
	{TCP, GPU, Host}:  {CrossHost: true, Encryptable: true, Staged: true},
	{TCP, Host, GPU}:  {CrossHost: true, Encryptable: true, Staged: true},
	{TCP, GPU, File}:  {CrossHost: true, Encryptable: true, Staged: true},
	{TCP, File, GPU}:  {CrossHost: true, Encryptable: true, Staged: true},
}

// An UnsupportedError says that a transport cannot join two locations.
type UnsupportedError struct {
	Transport     Transport
	Local, Remote Location
	Reason        string
}

func (e *UnsupportedError) Error() string {
	return fmt.Sprintf("transport %v cannot join local %v and remote %v: %s", e.Transport, e.Local, e.Remote, e.Reason)
}

// Supports looks up a pair of locations without connecting. For Auto it gives
// the first transport's answer. Its error is an *UnsupportedError. Whether the
// transport works between two given engines is for Peer.Paths to say.
func Supports(t Transport, local, remote Location) (Features, error) {
	for _, candidate := range t.candidates() {
		if features, ok := table[pair{candidate, local, remote}]; ok {
			return features, nil
		}
	}
	return Features{}, &UnsupportedError{t, local, remote, "no such transport or location"}
}

var preference = []Transport{SharedMemory, RDMA, TCP}

// candidates returns the transports that t allows, best first.
func (t Transport) candidates() []Transport {
	switch {
	case t == Auto:
		return preference
	case t < transportCount:
		return preference[t-1 : t]
	}
	return nil
}
