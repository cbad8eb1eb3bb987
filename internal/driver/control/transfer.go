package control

import "time"

// The calls that take a volume to another node or pool. Each answers within about a second, and is repeated until the
// phase is the wanted one. A driver forgets what it was asked when it restarts, and after five minutes with no call.
//
// The copy is a volume with an ID of its own. It cannot be staged until its source has given up that right for good.
const (
	// Identify returns how other drivers reach and know this one. The key is new at each start.
	Identify Method[struct{}, Peer] = "Identify"
	// Receive is asked of the driver that gets the copy.
	Receive Method[Incoming, Transfer] = "Receive"
	// Send is asked of the driver that has the volume, which may be the same one.
	Send Method[Outgoing, Transfer] = "Send"
	// Import copies a directory of the host into a new volume.
	Import Method[Importing, Transfer] = "Import"
)

// Peer is a driver, as others know it.
type Peer struct {
	// Address is host:port. It is empty if the driver takes no volumes from others.
	Address string `json:"address,omitempty"`
	// Key is the SHA-256 of its public key, in hex.
	Key string `json:"key"`
}

// Incoming lets one driver write one copy.
type Incoming struct {
	// Copy is the ID of the new volume: up to 100 lower-case letters, digits and dashes.
	Copy string `json:"copy"`
	// Step is Accept, Promote or Abandon.
	Step Step `json:"step"`
	// From is the key of the sender.
	From string `json:"from,omitempty"`
	// Pool is empty for the default one.
	Pool  string `json:"pool,omitempty"`
	Claim string `json:"claim,omitempty"`
	// Standby keeps the copy whole between one refresh and the next.
	Standby bool `json:"standby,omitempty"`
	// Base is the ID of a standby in the same pool, which becomes this copy so that little has to be sent.
	Base string `json:"base,omitempty"`
}

// Outgoing sends a volume to the driver that accepts its copy.
type Outgoing struct {
	Volume string `json:"volume"`
	Copy   string `json:"copy"`
	// Step is Follow, HandOver, Refresh, Abandon, TakeBack, Finish or Retire.
	Step Step `json:"step"`
	To   Peer `json:"to,omitzero"`
	// Interval is the time from one refresh of a standby to the next.
	Interval time.Duration `json:"interval,omitempty"`
	// BytesPerSecond limits what is sent while the application runs. Zero means no limit.
	BytesPerSecond int64 `json:"bytesPerSecond,omitempty"`
	// Withhold makes HandOver end at Committed, so that several volumes can then all be promoted, or all be taken back.
	Withhold bool `json:"withhold,omitempty"`
}

// Importing makes a volume of a directory of the host, which is only read.
type Importing struct {
	Copy string `json:"copy"`
	// Step is Follow, HandOver or Abandon. HandOver makes the last pass at once, so nothing may use the directory by then.
	Step Step `json:"step"`
	// Path is as the host sees it. The caller must have it from the claim's PersistentVolume.
	Path  string `json:"path"`
	Claim string `json:"claim,omitempty"`
	// Size, Filesystem and Parameters are as in CreateVolume. More data than fits is OutOfRange, with the size that is needed.
	Size       int64             `json:"size"`
	Filesystem string            `json:"filesystem,omitempty"`
	Parameters map[string]string `json:"parameters,omitempty"`
}

// The steps of a transfer, beside Abandon. On the receiver, Abandon deletes a copy that is not Live. On the sender it stops
// sending, unless the phase is Committed or HandedOver. On either, it answers Abandoned for what is unknown.
const (
	// Accept lets the sender in. The phase is Waiting, Copying, Standing or Live.
	Accept Step = "Accept"
	// Promote makes a Standing standby Live, without its source. So it does the copy of a volume that is Committed.
	Promote Step = "Promote"

	// Follow copies and verifies while the application runs, and then keeps up with it. The phase is Copying or CaughtUp.
	Follow Step = "Follow"
	// HandOver is Follow until the volume is unstaged. Then it makes the last pass, gives up the volume (Committed),
	// and tells the receiver (HandedOver). Ask for it only once the PersistentVolume names the copy.
	HandOver Step = "HandOver"
	// Refresh keeps a standby up to date. The phase is Copying until the first is whole, and then Standing.
	Refresh Step = "Refresh"
	// TakeBack is Abandon for a Committed volume. Ask for it only once the receiver has answered Abandoned,
	// or if the hand-over was withheld and the copy will never be promoted.
	TakeBack Step = "TakeBack"
	// Finish deletes a volume that was given up for this copy. Ask for it only once the receiver has answered Live. The phase is Done.
	Finish Step = "Finish"
	// Retire keeps a volume whose standby was promoted from ever being staged again. Its data stays. The phase is Done.
	Retire Step = "Retire"
)

// The phases of a transfer, beside Copying, Done and Abandoned.
const (
	Waiting    Phase = "Waiting"
	CaughtUp   Phase = "CaughtUp"
	Committed  Phase = "Committed"
	HandedOver Phase = "HandedOver"
	Standing   Phase = "Standing"
	Live       Phase = "Live"
)

// Transfer says where one end of a transfer stands.
type Transfer struct {
	Phase Phase `json:"phase"`
	// Trouble is why the last attempt failed. The driver tries again by itself, and goes on where it was.
	Trouble string `json:"trouble,omitempty"`
	// NoRoom says that the trouble is a full pool at the receiver.
	NoRoom     bool  `json:"noRoom,omitempty"`
	DoneBytes  int64 `json:"doneBytes,omitempty"`
	TotalBytes int64 `json:"totalBytes,omitempty"`
	// SentBytes is what has crossed the network.
	SentBytes int64 `json:"sentBytes,omitempty"`
	// Size is the copy's, on the receiver.
	Size int64 `json:"size,omitempty"`
	// AsOf is the instant that a Standing standby shows.
	AsOf time.Time `json:"asOf,omitzero"`
}
